"""Drop-ins with other libraries' names, arguments and results, for any framework's tensors."""
