"""From a user's files to the micro-batches of one rank.

sources   DATA as a stream of rows, each with its file and line
samples   a row as text, with the spans that carry loss (`chat` finds them in a conversation)
corpus    samples as tokens, in a memory-mapped cache
steps     which rows make up step k, and which rank takes which
batches   a rank's rows as tensors, packed or padded
feed      the micro-batches of one data rank for each step, with their counts
"""
