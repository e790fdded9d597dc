"""P9: a program ends on `durable`, interrupted or not, as it does on the framework's own runner."""
