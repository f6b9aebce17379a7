"""Learning the sentiment task: the parts of time_to_result.py and sentiment.py."""
