"""What every transport shares: the API key, models, admission, running a request and metrics."""
