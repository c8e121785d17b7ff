"""Every threshold of the quantizer, with its reason.

Changing a value can change the weights, and so the `content_hash`, of newly quantized models. A `_FRACTION` is
between 0 and 1. A `_MAC_BUDGET` is a number of multiply-accumulates: a step uses as many rows as its budget
allows, so a large model takes seconds and a small model is measured on many rows. A comment covers the values
directly below it. Values without a comment only bound a number of rows, and have no recorded derivation.

This module imports nothing, because the API, the ML stages and the command line read `DEFAULT_TOLERANCE`.
"""

# The default of `tolerance`. The limit of every accuracy metric is a multiple of the tolerance.
DEFAULT_TOLERANCE = 0.05

# --- Calibration and validation rows ---

# One calibration row in this many is held out for validation.
HOLDOUT_DIVISOR = 4
# With fewer rows, all are needed for validation, and the model is quantized as if there were no data.
MIN_ROWS_TO_SPLIT = 8
# Validation runs many times, so its rows and their float outputs stay in memory.
MAX_HOLDOUT_ROWS = 2048
MAX_VALIDATION_BYTES = 32 << 20
VALIDATION_MAC_BUDGET = 3e11
MIN_BUDGETED_HOLDOUT_ROWS = 16
# A tabular model's worst rows are rare, so it is validated on calibration rows too, up to these bounds.
MAX_TABULAR_VALIDATION_ROWS = 4096
TABULAR_VALIDATION_MAC_BUDGET = 5e9
# With fewer validation rows, further float outputs are computed to estimate each field's standard deviation.
MIN_ROWS_FOR_FIELD_STD = 32

# --- Activation statistics ---

STATISTICS_MAC_BUDGET = 1e11
MIN_STATISTICS_ROWS = 8
MAX_STATISTICS_ROWS = 8192
# A recurrent model's layers see one vector for every time step of a row, so fewer rows are enough.
MAX_STATISTICS_SEQUENCES = 256
# The reservoir sizes for each layer, which keep memory independent of the number of calibration rows.
MIN_MAX_RESERVOIR_SIZE = 128
PATCH_RESERVOIR_SIZE = 1024

# --- Quantization without data ---

SYNTHETIC_MAC_BUDGET = 1e10
MIN_SYNTHETIC_ROWS = 2
MAX_SYNTHETIC_ROWS = 64

MAX_SYNTHETIC_ROWS_WITH_CONVOLUTIONS = 8
# Fewer synthetic vectors cannot separate a channel's mean from its variance.
MIN_VECTORS_FOR_MEAN = 8
# A layer whose predicted error is above this after smoothing stays in float.
MAX_LAYER_ERROR = 0.08
# Synthetic rows overstate the outputs' error. So the accuracy fallback starts only above the first value, and
# then continues down to the second.
DATA_FREE_FALLBACK_START_ERROR = 0.15
DATA_FREE_FALLBACK_TARGET_ERROR = 0.05
# A synthetic image has no object, so the boxes of DETR's queries are arbitrary. DETR-ResNet-50 has an error of 0.32
# on such images, and keeps all its confident detections on real ones.
DATA_FREE_QUERY_FALLBACK_START_ERROR = 0.5
# They understate an embedding's error, by a factor of 1.1 to 1.5. Above this distance, layers move to int16, which
# aims at 0.063 on real rows: a cosine of 0.998.
DATA_FREE_EMBEDDING_ERROR = 0.045
# A first layer whose bias has a larger root mean square seems to cancel features that are far from zero. Only
# real rows would show those, so the layer stays in float.
MAX_FIRST_LAYER_BIAS_RMS = 2

# --- Layers that stay in float whatever the data ---

# A smaller or narrower embedding table saves almost nothing in int8, where each row also stores three floats.
MIN_EMBEDDING_PARAMETER_FRACTION = 0.005
MIN_EMBEDDING_WIDTH = 8
# Finding the range of this few raw features takes about as long as multiplying them in float.
SMALL_INPUT_MAX_FEATURES = 32
SMALL_INPUT_MAX_MAC_FRACTION = 1 / 3
# Quantizing a row takes longer than this many float dot products over it.
SMALL_HEAD_MAX_OUTPUTS = 8
SMALL_HEAD_MAX_PARAMETER_FRACTION = 0.02
# Quantizing a vector and rescaling its products takes longer than this many float MACs, with one row in each lane.
NARROW_LAYER_MAX_WEIGHTS = 1024
# Moving one input of a narrow layer to its row's lane takes as long as this many MACs.
NARROW_LAYER_MACS_PER_TRANSPOSE = 16
# In a model with more MACs than this for each row, the precision of a narrow layer hardly changes the time.
NARROW_LAYER_MAX_MODEL_MACS = 100_000
# A layer is memory-bound if it has fewer MACs than these for each element that it reads plus each that it writes.
# It writes its output in any precision, so only reading counts in full against int8.
MEMORY_BOUND_MACS_PER_INPUT = 32
MEMORY_BOUND_MACS_PER_OUTPUT = 16
# If memory-bound layers are a larger part of a model, they are quantized anyway, since int8 was requested.
MEMORY_BOUND_MAX_PARAMETER_FRACTION = 0.02
MEMORY_BOUND_MAX_MAC_FRACTION = 0.5
# Quantizing Q, K and V takes time linear in the token count, and saves time quadratic in it. Below this count,
# float attention is as fast on CPUs without VNNI. It cannot depend on the CPU, because it changes the result.
INT8_ATTENTION_MIN_TOKENS = 96
# In a smaller head the softmax takes most of the time. In a larger one, an accumulator could overflow.
INT8_ATTENTION_HEAD_SIZES = range(24, 65_537)
# The int8 softmax subtracts a margin of 2^-22 times a query's largest score. If every key has a bias this low or
# lower, the margin costs precision, and from about -1e8 it makes every numerator 0.
INT8_ATTENTION_MAX_MASK_BIAS = -1e6
# If fewer validation rows than this use int8 attention, it is validated on this many rows joined from them.
JOINED_ROW_COUNT = 6
MAX_JOINED_ROW_TOKENS = 512
# Joined rows are unnatural, so any layer can exceed the tolerance on them. Int8 attention is then kept if it
# multiplies the error by at most this.
MAX_ATTENTION_ERROR_RATIO = 1.25

# --- SmoothQuant ---

# A layer is smoothed if its predicted error is above this.
SMOOTHQUANT_ERROR_THRESHOLD = 0.04
# The threshold of the second attempt. More smoothing costs speed, so it is used only if the first attempt fails.
SMOOTHQUANT_RETRY_ERROR_THRESHOLD = SMOOTHQUANT_ERROR_THRESHOLD / 2
# Entities and answers depend on single tokens, whose errors no pooling averages out. Most of their error comes from
# the outlier channels of layer norms, so the layers that read one have the first threshold. Smoothing the other
# layers raises the error of their weights, so those have the second.
SMOOTHQUANT_SPAN_NORMALIZED_ERROR_THRESHOLD = 0.015
SMOOTHQUANT_SPAN_ERROR_THRESHOLD = MAX_LAYER_ERROR
# The migration strengths (alpha) that are tried: how much of the channels' imbalance the weights take over.
SMOOTHQUANT_MIGRATION_STRENGTHS = (0.25, 0.5, 0.75)
# Smoothing makes the quantized values larger, which slows the AVX2 kernels, so it must divide the error by this.
SMOOTHQUANT_MIN_ERROR_RATIO = 1.2
# A token has massive activations if its range is over this multiple of the median token's. Such tokens, often the
# first one and punctuation, inflate a layer's predicted error, although the next layer norm scales their errors down.
# Smoothing then overfits the few synthetic tokens, as real ones activate other channels after a GELU: it quadruples
# the logit error of BART-large. So without data, only the other tokens count, against `MAX_LAYER_ERROR`.
MASSIVE_TOKEN_RANGE_RATIO = 3
# A layer with a smaller fraction of the MACs cannot slow the model, so with real rows it has a lower threshold.
SMOOTHQUANT_CHEAP_LAYER_MAC_FRACTION = 0.01
SMOOTHQUANT_CHEAP_LAYER_ERROR_THRESHOLD = 0.015
# Later layers amplify the error of the convolutions in this first fraction of the MACs. Without data, no validation
# would catch that, so they have no threshold. Synthetic images are also most like real ones at these layers.
SMOOTHQUANT_EARLY_MAC_FRACTION = 0.08
# A channel that is inactive on the sample may be active on other rows, so none counts as less than this multiple
# of the mean magnitude. Synthetic rows leave many channels inactive, so they have a higher floor, except after a
# layer norm, whose channels behave alike on any rows.
MIN_CHANNEL_MAGNITUDE_RATIO = 0.5
MIN_SYNTHETIC_CHANNEL_MAGNITUDE_RATIO = 2.0
# The error of a wider layer is predicted from this many of its output channels.
NOISE_MODEL_MAX_OUTPUTS = 256

# --- Other transforms ---

# Weight columns whose norms differ by a larger ratio have a feature scaler folded into them.
EQUALIZATION_NORM_RATIO = 4
# The norms of shorter columns differ more by chance, so the ratio is increased for them.
EQUALIZATION_REFERENCE_COLUMN_LENGTH = 16
# With fewer channels, finding each pixel's range takes too long compared with multiplying the pixel.
PER_PIXEL_MIN_CHANNELS = 128
# If a normalization's scales differ by a larger ratio, folding it would round one channel's weights to zero.
FOLDED_NORMALIZATION_MAX_SCALE_RATIO = 2

# --- GPTQ ---

# For a larger layer, GPTQ takes too long and gains less.
GPTQ_MAX_WEIGHTS = 600_000
GPTQ_MAX_DEPTH = 1536
# Fewer input patches say too little about which inputs are correlated.
GPTQ_MIN_PATCHES = 128
# Errors are propagated within blocks of this many columns, which bounds the time per weight.
GPTQ_BLOCK_COLUMNS = 384
# The errors of this many columns are propagated by one matrix product (the paper's lazy batch update).
GPTQ_BATCH_COLUMNS = 32
# Few patches overstate correlations, and a column that is inactive in them may not stay so. The Hessian's damping
# is this value plus half the number of columns per patch.
GPTQ_MIN_DAMPING = 0.02

# --- The weight norm limit, for AVX2's 16-bit accumulators ---

# The largest L2 norm of the 16 quantized weights that share an accumulator: the square root of 2^15.
WEIGHT_NORM_LIMIT = 181
# Bounds the loss of precision: every output channel keeps at least 79 of its 127 values.
MAX_SCALE_INFLATION = 1.6
# A smaller layer would gain too little speed.
NORM_LIMIT_MIN_OUTPUTS = 64
NORM_LIMIT_MIN_WEIGHTS = 1 << 14

# --- int16 layers ---

# A row is multiplied in float if its scale times a typical weight row's norm is above this step. The noise in the
# layer's outputs is about 0.4 times that product. Ordinary hidden rows are larger than ordinary features.
INT16_MAX_FEATURE_STEP = 2.5e-3
INT16_MAX_HIDDEN_STEP = 1e-2

# --- Static quantization of feature maps ---

# A feature map stays in float if its quantization noise would be a larger fraction of a depthwise layer's output.
MAX_DEPTHWISE_ERROR = 0.02
# A row that saturates a checked range is scored twice, so such ranges are this much wider than the observed ones.
SATURATION_CHECK_RANGE_SCALE = 1.25

# --- Static quantization of vectors, always with a saturation check ---

MAX_VECTOR_CALIBRATION_ROWS = 8192
# A saturated row is scored again with dynamic quantization, so a range needs to cover only this fraction of rows.
VECTOR_RANGE_QUANTILE = 0.998
# If the layers that would use the ranges have a smaller fraction of the MACs, the gain is too small.
VECTOR_RANGE_MIN_MAC_FRACTION = 0.5
# With fewer calibration rows for each range, too many rows would saturate one range or another.
MIN_ROWS_PER_VECTOR_RANGE = 50
# Ranges are this much wider if the error then stays within this fraction of the target. Fewer rows saturate them,
# and small quantized values are summed faster on AVX2.
WIDE_VECTOR_RANGE_SCALE = 2
WIDE_VECTOR_RANGE_ERROR_FRACTION = 0.7

# --- Input limits ---

# Dynamic quantization never clips, but one huge feature leaves few quantized values for the others. So a feature
# may reach this multiple of its largest calibrated magnitude.
INPUT_MAX_MAGNITUDE_RATIO = 50
# Static quantization clips, so with it an input may pass either end of its range by this fraction of the range.
INPUT_CLIPPING_MARGIN = 0.5
# No sample shows a feature's tail. A model with a float fallback uses it for the rows that pass either end of a
# feature's range by this fraction of the range.
INPUT_FLOAT_FALLBACK_MARGIN = 0.5
# A feature that is non-zero in a smaller fraction of rows, such as an image's corner, has not shown its magnitude.
INPUT_MIN_NONZERO_FRACTION = 0.1
# A larger input has limits for each channel instead of each element.
INPUT_MAX_ELEMENT_LIMITS = 4096

# --- Accuracy fallback ---

# Decisions that are made on the validation rows overfit them, so they aim for this fraction of the tolerance.
TARGET_ERROR_FRACTION = 0.93
TABULAR_TARGET_ERROR_FRACTION = 0.85
# Layers go from int16 to float until this fraction of the target error is used, which leaves the rest to int8.
INT16_ERROR_FRACTION = 0.5
# Errors add only approximately as squares, so each iteration aims slightly below the target.
FALLBACK_STEP_FRACTION = 0.99
# A site that alone causes this multiple of the target error must fall back, whatever that costs.
DOMINANT_SITE_ERROR_RATIO = 1.5
# Sensitivity analysis tries every site alone, within this budget for all of them together.
SENSITIVITY_MAC_BUDGET = 2e11
MIN_SENSITIVITY_ROWS = 2
# If even those rows would exceed the first value, it measures groups of sites, in as many runs as that value allows.
# BERT-base and ResNet-50 are below it.
MAX_SENSITIVITY_MACS = 1e12
MIN_SENSITIVITY_RUNS = 16
# Stands for an infinite error in sums of squares.
MAX_SENSITIVITY_ERROR = 1e3
# The cost of a fallback, as a fraction of the model's MACs, includes the layer's fraction of the parameters times
# the first value, or the second value in MACs for each activation that is then stored as float.
PARAMETER_COST_WEIGHT = 0.25
MACS_PER_FLOAT_ACTIVATION = 16
# Below this fraction of both its MACs and its parameters in integers, a model is quantized in name only.
MIN_INTEGER_FRACTION = 0.1

# --- Accuracy metrics. Each `_LIMIT` is a multiple of the tolerance ---

# Quantization noise is nearly normal, so the worst of thousands of rows is about five standard deviations out.
WORST_FIELD_ERROR_LIMIT = 6
WORST_EMBEDDING_DISTANCE_LIMIT = 4
# A field that is non-zero in a smaller fraction of the rows has not shown its standard deviation.
FIELD_MIN_NONZERO_FRACTION = 0.02
# int16 is cheap for a tabular model, so no row's probability may be off by more than the tolerance. Fewer rows
# than this show less of the tail, and get a lower limit.
TABULAR_ROWS_FOR_TAIL = 1000
TABULAR_CHANGED_LABELS_LIMIT = 0.2
# Few rows of a steep classifier are near a decision boundary, so the logit error of this nearest fraction of the
# rows is judged as if they were on it.
BOUNDARY_FRACTION = 0.1
BOUNDARY_PROBABILITY_ERROR_LIMIT = 0.4
# Nearly all of a detector's anchors, or of a segmentation's pixels, are clearly background.
MAP_BOUNDARY_FRACTION = 0.001
MAP_BOUNDARY_PROBABILITY_ERROR_LIMIT = 0.2
MAP_WORST_PROBABILITY_ERROR_LIMIT = 2
# ResNet-50 in int8 keeps its labels, yet moves one image's probability in a hundred by over 0.3, and its 1,000
# logits by 15% of their standard deviation.
PROBABILITY_ERROR_LIMIT = 0.15
WORST_PROBABILITY_ERROR_LIMIT = 15
MAX_LOGIT_ERROR_LIMIT = 5
MIN_WORST_LOGIT_ERROR_LIMIT = 10
WORST_TO_MEAN_LOGIT_LIMIT_RATIO = 3
# A few rows near a decision boundary dominate the mean probability error, so it omits this worst fraction.
PROBABILITY_ERROR_TRIM_FRACTION = 0.25
# One changed decision among a few rows proves little. The limit is 1 plus this value over the square root of the
# number of decisions, which allows for three standard errors.
CHANGED_DECISIONS_MARGIN = 15

# A task's predictions judge a model only if they have this many items, such as entities or boxes. Otherwise
# the metrics of its tensors do.
MIN_TASK_ITEMS = 20
# If the held-out rows have too few items, calibration rows join them, up to the larger of this multiple of their
# number and `MIN_BUDGETED_HOLDOUT_ROWS`.
MAX_TASK_VALIDATION_ROWS_RATIO = 4
# One changed item among a few proves little, so the limit of changed predictions allows for sampling error.
TASK_AGREEMENT_STANDARD_ERRORS = 2

# --- Inference of an output's kind ---

MIN_ROWS_TO_ESTIMATE_STD = 4
MIN_EMBEDDING_SIZE = 32
# Cosine similarity hides the error of rows that vary by less than this fraction of their mean.
MIN_EMBEDDING_VARIATION = 0.1
MIN_TABULAR_EMBEDDING_VARIATION = 0.7
# Integers that come from arithmetic are a rounded regression if they take more distinct values than this.
MAX_DISTINCT_LABELS = 32
# A narrower head of an image or text model is as likely to be a regression, such as a pose or a box.
MIN_INFERRED_CLASSES = 8
# A classifier's median row gives its top class at least this probability, and this multiple of a uniform one.
MIN_TOP_PROBABILITY = 0.2
MIN_TOP_TO_UNIFORM_RATIO = 4
# Logits and embedding dimensions have a common unit, so neither their means nor their standard deviations differ
# much. The means' dispersion is relative to the mean standard deviation, and the ratio is of the smallest standard
# deviations to the median one.
COMMON_SCALE_MAX_MEAN_DISPERSION = 3
COMMON_SCALE_MIN_STD_RATIO = 0.05
