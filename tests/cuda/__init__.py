"""The CUDA target's tests. They run on an emulated GPU, in processes of their own."""
