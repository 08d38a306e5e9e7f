"""What is known about individual operators, by name. In-place forms share their name."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


SHAPE_ONLY = _names("""
    empty_like zeros_like ones_like full_like rand_like randn_like randint_like
    new_empty new_empty_strided new_zeros new_ones new_full
""")
"""Their results do not depend on the numbers in their operands."""

REBINDING = _names("set resize resize_as")
"""They point a tensor at other memory."""

DETACHING = _names("detach detach_copy")

_NORMALISING = _names("""
    native_batch_norm _native_batch_norm_legit _batch_norm_with_update cudnn_batch_norm
    miopen_batch_norm batch_norm instance_norm batch_norm_update_stats
    batch_norm_gather_stats batch_norm_gather_stats_with_counts
""")
SIDE_EFFECTS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(_NORMALISING, ("running_mean", "running_var")),
    **dict.fromkeys(("_cudnn_rnn", "miopen_rnn"), ("dropout_state",)),
}
"""The arguments that they update while training, whether or not their schema says so."""

BACKWARD_FROM_RESULT = _names("_softmax _log_softmax")
"""Their backward does not read their operand, which is often the largest tensor of a step."""

WITH_WORKSPACE = _names("_cudnn_rnn miopen_rnn mkldnn_rnn_layer")
"""They return memory for their backward, which that uses up."""

CACHED_ARGUMENTS = {"_cudnn_rnn": 3}
"""The place of an optional argument that only repeats others, and has no derivative.

cuDNN's is the flat buffer that its weights are views of. Without it, it makes one from them.
"""

PRODUCTS = _names("mm bmm addmm baddbmm _grouped_mm _scaled_dot_product_efficient_attention")
CONVOLUTIONS = _names("convolution _cudnn_rnn")
"""In float32, these and `PRODUCTS` may be computed in TF32, each kind by a setting of its own."""

DRAWING = _names("bernoulli normal uniform exponential rand_like randn_like")

FILLING = _names("copy fill zero normal uniform")

AVERAGING = _names("detach identity clone copy _to_copy add sub mul lerp")
"""All that it takes to copy weights, or to keep a moving average of them."""

COMPARING = _names("eq ne lt le gt ge")

MASK_ALGEBRA = _names("_to_copy mul bitwise_and bitwise_or bitwise_not logical_and logical_not")
"""What is commonly done to a comparison before it selects something."""

IMPLICIT_SAMPLERS = _names("_standard_gamma _sample_dirichlet")
"""The gradient of their draws holds for the distribution, and not for one random state."""

SUMMING_BACKWARD = _names("embedding index index_select gather take")
"""Their backward adds up the gradients of repeated indices, in the operand's own dtype."""

RESHAPING = _names("view _unsafe_view")

MOVING = (
    RESHAPING
    | DETACHING
    | _names("""
    alias clone contiguous copy expand permute t transpose squeeze unsqueeze select slice split
    split_with_sizes unsafe_split unsafe_split_with_sizes unbind narrow diagonal unfold reshape
    _reshape_alias cat stack flip roll repeat tril triu index index_select gather take embedding
    constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
    replication_pad2d replication_pad3d im2col pixel_shuffle pixel_unshuffle channel_shuffle
    upsample_nearest1d upsample_nearest2d upsample_nearest3d view_as_real view_as_complex _conj
    _neg_view masked_fill masked_select masked_scatter where fill zero index_fill select_scatter
    slice_scatter diagonal_scatter diag_embed select_backward slice_backward _pack_padded_sequence
    lift_fresh lift_fresh_copy _to_dense _to_sparse _to_sparse_csr
""")
)
"""They only move numbers about."""

COPYING = MOVING | _names("_to_copy identity overlay")
"""What is done to a tensor just before it is sent, or just after: `x.detach().contiguous()`."""

EXACT = MOVING | _names("""
    neg abs relu threshold hardtanh clamp clamp_min clamp_max maximum minimum max min amax amin
    sort topk kthvalue median cummax cummin max_pool2d_with_indices max_pool3d_with_indices
    adaptive_max_pool2d adaptive_max_pool3d sign sgn round floor ceil trunc threshold_backward
    native_dropout bernoulli
""")
"""They cannot round a change away: a result stands still only where its derivative is 0."""

TRUSTED = (
    EXACT
    | IMPLICIT_SAMPLERS
    | _names("""
    _to_copy add sub rsub mul div reciprocal pow sqrt rsqrt exp exp2 expm1 log log2 log10 log1p
    sin cos tan asin acos atan atan2 sinh cosh tanh erf erfc sigmoid softplus log_sigmoid_forward
    gelu silu mish elu celu leaky_relu _prelu_kernel hardswish hardsigmoid glu lerp addcmul addcdiv
    nan_to_num remainder fmod frac
    sum mean var std var_mean std_mean cumsum logsumexp linalg_vector_norm trace
    mm bmm addmm baddbmm mv addmv dot linear matmul convolution _grouped_mm
    _softmax _log_softmax _safe_softmax native_layer_norm native_group_norm native_batch_norm
    _native_batch_norm_legit _native_batch_norm_legit_no_training _batch_norm_with_update
    cudnn_batch_norm miopen_batch_norm _fused_rms_norm _weight_norm_interface
    avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d
    upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d col2im
    _coalesce _sparse_addmm _sparse_coo_tensor_with_dims_and_tensors
    index_add scatter_add mkldnn_rnn_layer _cudnn_rnn _thnn_fused_lstm_cell _thnn_fused_gru_cell
    nll_loss_forward nll_loss2d_forward mse_loss smooth_l1_loss huber_loss
    binary_cross_entropy_with_logits normal uniform rrelu_with_noise
    native_layer_norm_backward native_batch_norm_backward native_group_norm_backward
    cudnn_batch_norm_backward convolution_backward _softmax_backward_data
    _log_softmax_backward_data tanh_backward sigmoid_backward gelu_backward leaky_relu_backward
""")
)
"""Their backward holds for all operands. Every other operator is checked by secants."""

ATTENTION = _names("""
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
""")
"""Fused kernels that return the output and then each row's log-sum-exp."""

OVERWRITING = {
    "index_put": "values",
    "_index_put_impl": "values",
    "put": "source",
    "scatter": "src",
    "index_copy": "source",
}
"""Indexed writes, in which one of several writes to a place wins, and the argument written."""

FAKE_QUANTISING = _names("""
    fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask
    _fake_quantize_per_tensor_affine_cachemask_tensor_qparams _fused_moving_avg_obs_fq_helper
    _fake_quantize_learnable_per_tensor_affine _fake_quantize_learnable_per_channel_affine
""")
"""They round, and their backward is documented to pass the gradient straight through."""

ROUNDING = FAKE_QUANTISING | _names("round floor ceil trunc sign sgn bernoulli")

LOOKUPS = _names("embedding index index_select gather")

REDUCING = _names("""
    sum mean var std var_mean std_mean linalg_vector_norm max min amax amin aminmax median
    logsumexp dot nll_loss_forward mse_loss smooth_l1_loss huber_loss
    binary_cross_entropy binary_cross_entropy_with_logits
""")

COMPARING_LOSSES = _names("""
    mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits dist
""")
"""They take a prediction and a target."""

LOG_PROBABILITIES = _names("""
    _log_softmax logsumexp log log1p log_sigmoid_forward binary_cross_entropy_with_logits
""")
"""One of these is among the last steps of nearly every log-probability."""
