"""Small models whose obvious gradient some runtime refuses or gets wrong, each with the shapes to feed.

An input whose name starts with `w` becomes an initializer. So does a `frozen` one, which gets no gradient.
"""

TRAPS = {
    "square_matmul": (
        "g (float[n,4] x, float[4,4] frozen) => (float[n,4] y) { h = MatMul(x, frozen) y = Tanh(h) }",
        {"x": (3, 4), "frozen": (4, 4)},
    ),
    "square_gemm": (
        "g (float[n,4] x, float[4,4] w) => (float[n,4] y) { h = Gemm<transB=1>(x, w) y = Tanh(h) }",
        {"x": (3, 4), "w": (4, 4)},
    ),
    "square_einsum": (
        'g (float[n,4] x, float[4,4] w) => (float[n,4] y) { y = Einsum<equation="bi,ij->bj">(x, w) }',
        {"x": (3, 4), "w": (4, 4)},
    ),
    "square_transposed": (
        "g (float[n,2,4] x, float[4,4] frozen) => (float[n,2,4] y) { t = Transpose(frozen) y = MatMul(x, t) }",
        {"x": (3, 2, 4), "frozen": (4, 4)},
    ),
    "square_in_function": (
        """g (float[n,4] x, float[4,4] frozen) => (float[n,4] y) { y = local.Layer(x, frozen) }
        <domain: "local", opset_import: ["" : 18]>
        Layer (a, b) => (c) { h = MatMul(a, b) c = Tanh(h) }""",
        {"x": (3, 4), "frozen": (4, 4)},
    ),
    "square_conv": (
        "g (float[n,4,9,9] x, float[4,4,3,3] w) => (float[n,4,9,9] y) { y = Conv<pads=[1,1,1,1]>(x, w) }",
        {"x": (1, 4, 9, 9), "w": (4, 4, 3, 3)},
    ),
    "square_pointwise": (
        "g (float[n,4,8,8] x, float[4,4,1,1] frozen) => (float[n,4,8,8] y) { y = Conv(x, frozen) }",
        {"x": (1, 4, 8, 8), "frozen": (4, 4, 1, 1)},
    ),
    "square_conv_transpose": (
        "g (float[n,4,3,3] x, float[4,4,2,2] w) => (float[n,4,6,6] y) { y = ConvTranspose<strides=[2,2]>(x, w) }",
        {"x": (2, 4, 3, 3), "w": (4, 4, 2, 2)},
    ),
    "stem": (
        """g (float[n,3,6,6] x, float[4,3,3,3] w) => (float[n,4,2,2] y) {
            h = Conv(x, w) y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(h) }""",
        {"x": (2, 3, 6, 6), "w": (4, 3, 3, 3)},
    ),
    "image_of_any_size": (
        """g (float[n,2,rows,columns] x, float[3,2,3,3] w) => (float[n,3,rows,columns] y) {
            h = Conv<pads=[1,1,1,1]>(x, w) y = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(h) }""",
        {"x": (2, 2, 3, 4), "w": (3, 2, 3, 3)},
    ),
    "strided_groups": (
        """g (float[n,4,length] x, float[4,2,3] w) => (float[n,4,1] y) {
            h = Conv<group=2, strides=[2]>(x, w) y = GlobalMaxPool(h) }""",
        {"x": (2, 4, 7), "w": (4, 2, 3)},
    ),
    "broadcast_at_run_time": (
        "g (float[n,3] x, float[m,3] z) => (float[n,3] y) { y = Mul(x, z) }",
        {"x": (4, 3), "z": (1, 3)},
    ),
    "two_broadcasts": (
        "g (float[a,b] x, float[c] z, float[d,e] u) => (float[a,b] y) { y = Max(x, z, u) }",
        {"x": (2, 3), "z": (3,), "u": (2, 1)},
    ),
    "merged_rows": (
        """g (float[n,m,3] x, float[3,4] w, float[4,2] w2) => (float[?,2] y) <int64[2] rows={-1,3}> {
            r = Reshape(x, rows) h = Gemm(r, w) a = Tanh(h) y = Gemm(a, w2) }""",
        {"x": (2, 3, 3), "w": (3, 4), "w2": (4, 2)},
    ),
    "merged_planes": (
        """g (float[n,m,3,4] x, float[4,2] w) => (float[?,3,2] y) <int64[3] planes={-1,3,4}> {
            r = Reshape(x, planes) h = MatMul(r, w) y = Sin(h) }""",
        {"x": (2, 3, 3, 4), "w": (4, 2)},
    ),
    "summed_size_under_two_names": (
        "g (float[n,m,k] x, float[l,2] z) => (float[n,m,2] y) { y = MatMul(x, z) }",
        {"x": (2, 2, 3), "z": (3, 2)},
    ),
    "image_of_open_sizes": (
        """g (float[n,1,h,v] x, float[2,1,3,3] w) => (float[n,2,?,?] y) { c = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w)
            y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(c) }""",
        {"x": (2, 1, 7, 6), "w": (2, 1, 3, 3)},
    ),
    "strided_signal": (
        """g (float[n,1,t] x, float[2,1,3] w, float[2,2,3] w2) => (float[n,2,?] y) {
            c = Conv<strides=[2]>(x, w) h = Tanh(c) y = Conv<strides=[2], pads=[1,1]>(h, w2) }""",
        {"x": (2, 1, 12), "w": (2, 1, 3), "w2": (2, 2, 3)},
    ),
    "joined_open_sizes": (
        "g (float[p,3] x, float[m,3] z) => (float[?,3] y) { c = Concat<axis=0>(x, z) y = Sin(c) }",
        {"x": (2, 3), "z": (3, 3)},
    ),
    "saved_after_a_shuffle": (
        "g (float[2,4,2,3] x) => (float[2,1,4,6] y) { h = DepthToSpace<blocksize=2>(x) y = Sin(h) }",
        {"x": (2, 4, 2, 3)},
    ),
    "padded_with_a_weight": (
        """g (float[n,3] x, float w) => (float[?,5] y) <int64[4] pads={1,0,0,2}> { h = Pad(x, pads, w) y = Sin(h) }""",
        {"x": (2, 3), "w": ()},
    ),
    "shared_size": (
        "g (float[n,3] x, float[n,3] z) => (float[n,3] y) { y = Mul(x, z) }",
        {"x": (4, 3), "z": (4, 3)},
    ),
    "summed_product": (
        "g (float[7,8] x, float[8,1] w) => (float y) { h = MatMul(x, w) y = ReduceSum<keepdims=0>(h) }",
        {"x": (7, 8), "w": (8, 1)},
    ),
    "four_readers": (
        """g (float[2,10,16] x, float[16,16] w) => (float[2,10,16] a, float[2,10,16] b, float[2,10,16] c,
            float[2,10,16] d) { a = Sin(x) b = MatMul(x, w) c = Cos(x) d = Tanh(x) }""",
        {"x": (2, 10, 16), "w": (16, 16)},
    ),
    "scan": (
        """g (float[2,3] h, float[t,2,3] x, float[3,3] w) => (float[2,3] last, float[t,2,3] y) {
            last, kept, y = Scan<num_scan_inputs=1, body=b (float[2,3] s, float[3,3] m, float[2,3] e)
                => (float[2,3] next, float[3,3] same, float[2,3] out) {
                p = MatMul(s, m) q = Add(p, e) next = Tanh(q) same = Identity(m) out = Sin(next) }>(h, w, x) }""",
        {"h": (2, 3), "x": (4, 2, 3), "w": (3, 3)},
    ),
    "scan_with_capture": (
        """g (float[n,3] h, float[t,n,3] x, float[3,3] w) => (float[n,3] last) {
            last = Scan<num_scan_inputs=1, scan_input_directions=[1], body=b (float[n,3] s, float[n,3] e)
                => (float[n,3] next) { p = MatMul(s, w) q = Add(p, e) next = Tanh(q) }>(h, x) }""",
        {"h": (2, 3), "x": (4, 2, 3), "w": (3, 3)},
    ),
    "scan_with_lookup": (
        """g (float[3] h, float[t,3] x) => (float[3] last) <int64[3] order = {2, 0, 2}> {
            last = Scan<num_scan_inputs=1, body=b (float[3] s, int64 at) => (float[3] next) {
                e = Gather(x, at) q = Mul(s, e) next = Tanh(q) }>(h, order) }""",
        {"h": (3,), "x": (4, 3)},
    ),
    "rnn": (
        """g (float[3,2,2] x, float[1,2,2] w, float[1,2,2] wr) => (float[3,1,2,2] y) {
            y = RNN<hidden_size=2>(x, w, wr) }""",
        {"x": (3, 2, 2), "w": (1, 2, 2), "wr": (1, 2, 2)},
    ),
    "elementwise_scan": (
        """g (float[3] h, float[4,3] x) => (float[3] last, float[4,3] y) {
            last, y = Scan<num_scan_inputs=1, body=b (float[3] s, float[3] e) => (float[3] next, float[3] out) {
                p = Add(s, e) next = Tanh(p) out = Sin(next) }>(h, x) }""",
        {"h": (3,), "x": (4, 3)},
    ),
    "loop": (
        """g (float[n,3] x, float[3,3] w) => (float[n,3] y) {
            trips = Constant<value=int64 {3}>() yes = Constant<value=bool {1}>()
            y = Loop<body=b (int64 i, bool go, float[n,3] s) => (bool again, float[n,3] next) {
                again = Identity(go) p = MatMul(s, w) next = Tanh(p) }>(trips, yes, x) }""",
        {"x": (2, 3), "w": (3, 3)},
    ),
    "recurrence_then_convolution": (
        """g (float[t,n,2] x, float[1,n,2] first, float[1,6,2] w, float[1,6,2] wr, float[3,2,3] wk) => (float[n,3,t] y)
            <int64[1] one={1}> {
            h = GRU<hidden_size=2>(x, w, wr, , , first) s = Squeeze(h, one) c = Transpose<perm=[1,2,0]>(s)
            y = Conv<pads=[1,1]>(c, wk) }""",
        {"x": (4, 2, 2), "first": (1, 2, 2), "w": (1, 6, 2), "wr": (1, 6, 2), "wk": (3, 2, 3)},
    ),
    "one_pixel": (
        "g (float[1,2,3,3] x, float[4,2,3,3] w) => (float[1,4,1,1] y) { y = Conv(x, w) }",
        {"x": (1, 2, 3, 3), "w": (4, 2, 3, 3)},
    ),
    "grouped_upsampling": (
        """g (float[1,8,3,3] x, float[8,2,3,3] w, float[16] wb) => (float[1,16,5,5] y) {
            y = ConvTranspose<group=8>(x, w, wb) }""",
        {"x": (1, 8, 3, 3), "w": (8, 2, 3, 3), "wb": (16,)},
    ),
    "signal_to_image": (
        """g (float[2,8,3] x, float[4,4,3,3] w) => (float[2,4,3,2] y) <int64[4] pixels={2,3,2,4}> {
            s = Transpose<perm=[0,2,1]>(x) r = Reshape(s, pixels) image = Transpose<perm=[0,3,1,2]>(r)
            y = Conv<pads=[1,1,1,1]>(image, w) }""",
        {"x": (2, 8, 3), "w": (4, 4, 3, 3)},
    ),
    "empty_weight": (
        "g (float[2,3] x, float[2,3] w, float[2,0] w0) => (float[2,3] y) { h = Concat<axis=1>(w, w0) y = Mul(x, h) }",
        {"x": (2, 3), "w": (2, 3), "w0": (2, 0)},
    ),
    "group_normalization": (
        """<ir_version: 10, opset_import: ["" : 21]> g (float[2,4,3] x, float[4] w, float[4] wb) => (float[2,4,3] y) {
            y = GroupNormalization<num_groups=2>(x, w, wb) }""",
        {"x": (2, 4, 3), "w": (4,), "wb": (4,)},
    ),
    "batch_normalization": (
        """g (float[n,2,3,3] x, float[2] w, float[2] wb) => (float[n,2,3,3] y) <float[2] m={1,2}, float[2] v={3,4}> {
            h = BatchNormalization(x, w, wb, m, v) y = Sin(h) }""",
        {"x": (2, 2, 3, 3), "w": (2,), "wb": (2,)},
    ),
    "resize_of_open_sizes": (
        """g (float[1,2,h,v] x) => (float[1,2,4,5] y) <int64[4] sizes={1,2,4,5}> {
            y = Resize<mode="linear">(x, , , sizes) }""",
        {"x": (1, 2, 3, 3)},
    ),
    "compress": (
        "g (float[n,m] x) => (float[n,k] y) <bool[3] keep={1,0,1}> { y = Compress<axis=1>(x, keep) }",
        {"x": (2, 3)},
    ),
    "branch_among_nodes": (
        """g (float[n,3] x, float[3,3] w, float[3] wb) => (float[n,3] y, float[n,3] z) {
            h = MatMul(x, w) total = ReduceSum<keepdims=0>(x) size = Abs(total) negative = Less(total, size)
            s, t = If<then_branch=a () => (float[n,3] p, float[n,3] r) { p = Sin(h) r = Mul(p, wb) },
                      else_branch=b () => (float[n,3] q, float[n,3] u) { q = Tanh(h) u = Cos(x) }>(negative)
            k = Exp(h) y = Mul(s, k) z = Add(t, wb) }""",
        {"x": (2, 3), "w": (3, 3), "wb": (3,)},
    ),
    "branch": (
        """g (float[n,3] x, float[3,3] w) => (float[n,3] y) {
            zero = Constant<value=float {0}>() total = ReduceSum<keepdims=0>(x) positive = Greater(total, zero)
            y = If<then_branch=a () => (float[n,3] p) { m = MatMul(x, w) p = Sin(m) },
                   else_branch=b () => (float[n,3] q) { k = MatMul(x, w) q = Tanh(k) }>(positive) }""",
        {"x": (2, 3), "w": (3, 3)},
    ),
}
