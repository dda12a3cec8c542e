"""What every GLM-5 release has in common. The caches and the kernels are laid out for it."""

LATENT, ROPE = 512, 64  # a token's compressed keys and values, and its rotated key
INDEX_HEADS, INDEX_DIM = 32, 128
INDEX_NORM_EPS = 1e-6
MAX_INDEX_TOPK = 2048
