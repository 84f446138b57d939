"""What a report shows of a model: statistics, warnings and thumbnails for every tensor."""
