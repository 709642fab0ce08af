"""Each parameter's entry in `optimizer.state`, and checkpoints."""
