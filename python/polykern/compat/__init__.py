"""Drop-ins with other libraries' names, arguments and results. They take any framework's tensors."""
