"""The code that runs on the GPU, in Triton. A "program" is Triton's word for a thread block.

Start with `qbackend.backends.cuda.layout`, which defines strips (16 output features) and k-tiles (64 input
features). `tiled` is an ordinary Triton matmul over that layout, and `gemv` is one for a few tokens.
`skinny` and `warpgroup` are the fast ones: they
are built from `fragments`, which is built from the single instructions in `threads`.

Upper-case parameters are compile-time constants. Tuples are built at compile time too, in `tl.static_range`
loops, and stand for arrays of registers. `OVERLAP` is explained in `threads`.

All but `skinny`, `warpgroup` and `fragments` must compile with Triton 3.3. There a function can return tuples of
tuples but nothing deeper, and `and` and `or` take only two operands and evaluate both. A dtype must be compared
with another dtype, since it never equals a constant that holds one.
"""
