"""What a semantic graph gives and where that lies, and copies of it with another tail."""
