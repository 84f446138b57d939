"""What a data set can be made from. Nothing here knows how a model wants its samples."""
