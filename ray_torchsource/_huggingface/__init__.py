"""The classes of `ray_torchsource.huggingface`. What they share with the stock classes is in the loader."""
