"""The report and the cards, read from finished outputs. Nothing here needs torch."""
