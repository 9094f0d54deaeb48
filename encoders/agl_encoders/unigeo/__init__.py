"""UniGeo: text-image retrieval, description and view generation on a multimodal language model."""
