"""What the operating system allows this process, and how the process keeps to it."""
