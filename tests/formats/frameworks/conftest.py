import importlib.util
import os

# Keras's default back end is TensorFlow, whether or not it is installed.
os.environ.setdefault("KERAS_BACKEND", "jax" if importlib.util.find_spec("jax") else "torch")
