"""Recurrent matting: the graphs of RobustVideoMatting, which pass a state from frame to frame."""
