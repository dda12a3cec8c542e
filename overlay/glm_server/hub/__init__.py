"""Models on the Hugging Face Hub: their headers, and downloading them."""
