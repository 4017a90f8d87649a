task: semantic
