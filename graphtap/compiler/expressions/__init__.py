"""Expressions: NumPy's operators and functions over a model's tensors, computed in its graph.

An expression is a tree of calls, and plain data. Each call names a function of `functions/`, which
adds ONNX nodes through the builder. That function runs twice: on an empty graph when the call is
written, which gives the result's shape and type or an error at that line, and on the model's graph
when a tap is compiled.

    text        parses the text form into calls
    calls       the tree, its checks, its hash, and its evaluation into a graph
    expression  the operators and methods that users write calls with
    formula     prints a tree
    functions/  one function for each call, with NumPy's semantics
    extension   adds a tap's expressions to a copy of the model
    mixing      finds expressions that combine the samples of a batch
"""
