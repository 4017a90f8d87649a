"""What a request does: plan, decode, segment and encode."""
