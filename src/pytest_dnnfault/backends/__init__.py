"""The only code that runs a framework's models. Each framework is one `Backend`."""
