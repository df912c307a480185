"""What every layer may use: errors, options, sizes, signals, finalizers and torch's private names."""
