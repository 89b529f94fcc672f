"""How a call of any recipe reaches PyTorch: its tensors, operators, modes and compiler."""
