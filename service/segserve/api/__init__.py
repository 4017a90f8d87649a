"""HTTP. The only importer of the web framework; its event loop only moves bytes."""
