"""HTTP plumbing: connections, middleware, streams and bodies."""
