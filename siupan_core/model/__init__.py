"""The networks, the sampler and the losses of the paper's section 2. They operate on tensors."""
