"""From a user's files to the micro-batches of one rank.

Every part of every row is trained on, kept as context, or named as left out. In the data's order:

sources    finds what to train and to evaluate on, and `files` picks a folder's or a glob's files
readers    reads a file as rows, and `rows` tells a file's shape from its columns
tokenize   turns a row into token ids and labels
cache      does that once, on every core, and reads the tokens back as a `Corpus`
findings   counts what was left out
sampler    says which rows make up step k: shuffling, mixing and packing
dataset    `load_data` runs all of the above, and returns the `RunData` that other packages ask
loader     `DataLoader` spreads a step's rows over the ranks, and collates the micro-batches

The loss mask is made in `tokenize.py`: `Encoder` gives the label -100 to each token outside a
row's trained spans. `chat/masks.py` finds the spans of a chat, and `rows.py` those of a prompt with
its completion. `mask_fields.py` reads a row's own say in it: `labels`, masks and `weight`.

Only this package may import `cache` and `sampler`.
"""
