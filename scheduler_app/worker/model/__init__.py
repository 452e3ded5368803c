"""The user's model as named tensors, on the devices and in the processes that hold it."""
