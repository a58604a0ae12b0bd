"""What the data and the loss agree on. Neither may import the other: the data needs no torch."""

IGNORED = -100  # the label of a token that counts in no loss
