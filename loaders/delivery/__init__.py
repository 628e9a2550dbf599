"""From planned batches to tensors in the trainer's hands: buffers, threads, worker processes and the device."""
