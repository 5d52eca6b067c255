"""From a user's files to the micro-batches of one rank.

Every part of every row is trained on, kept as context, or named as left out. In the data's order:

sources    finds what to train and to evaluate on, and `files` picks a folder's or a glob's files
readers    reads a file as rows, and `rows` tells a file's shape from its columns
tokenize   turns a row into token ids and labels
workers    does that on every core
cache      keeps the tokens, shard by shard, and `corpus` reads them back as rows
stream     or tokenizes them just ahead of the steps, and `token_files` reads tokens in place
findings   counts what was left out
orders     says which rows make up step k: by `sampler` in epochs, or by `blend` without end
dataset    `load_data` runs all of the above, and returns the `RunData` that other packages ask
loader     `DataLoader` spreads a step's rows over the ranks, and collates the micro-batches

The loss mask is made in `tokenize.py`: `Encoder` gives the label -100 to each token outside a
row's trained spans. `chat/masks.py` finds the spans of a chat, and `rows.py` those of a prompt with
its completion. `mask_fields.py` reads a row's own say in it: `labels`, masks and `weight`.

Only this package may import the modules from `cache` to `blend`.
"""
