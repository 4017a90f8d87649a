"""From a folder's manifest to a predictor that has answered a request."""
