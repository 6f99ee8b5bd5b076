"""Running a step on tensors that have shapes and no memory."""
