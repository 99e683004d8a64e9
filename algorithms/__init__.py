"""The Processing algorithms. Each converts its parameters into one `siupan` command."""
