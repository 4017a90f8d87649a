"""Speed and load measurements. docs/performance.md has the method and the figures."""
