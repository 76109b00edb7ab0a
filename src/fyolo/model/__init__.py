"""The model: preprocessing, a graph with its weights, and a decoder. Also its file formats and NumPy references."""
