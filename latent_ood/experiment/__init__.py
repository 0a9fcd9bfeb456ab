"""The one runner of every study: train, embed, score, rows."""
