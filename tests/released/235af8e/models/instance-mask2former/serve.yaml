task: instance
