"""Training jobs over HTTP. Each runs as an ordinary launch, so nothing here imports torch."""
