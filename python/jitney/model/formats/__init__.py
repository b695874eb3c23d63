"""File formats: model archives and their metadata, images and labels."""
