"""From a user's files to the micro-batches of one rank.

Every part of every row is trained on, kept as context, or named as left out.

sources   DATA as a stream of rows: `locating`, `folders` and `splits` pick the files, and
          `readers` reads them, through `json_files`, `tables` and `columnar`
samples   a row as text, with the spans that carry loss; `chat` finds them in a conversation,
          and `loss_fields` and `token_rows` obey the fields that say what to train
encoding  a sample as tokens and labels
cache     all of that on every core, written once; `findings` counts what was left out
corpus    the cached rows of one source or several, each in its `token_file`
loading   a run's corpora to train and to evaluate on, from the sources of its `selection`
steps     which rows make up step k; `mixing` orders sources, and `packing` groups rows
feed      one data rank's micro-batches for each step; `spreading` deals, `batches` collates
"""
