def trusted(uri):
    from ray_torchsource import TorchCheckpoint

    return TorchCheckpoint.from_uri(uri, trust=True)
