from .file_scoring import score_files as score_files
from .scoring import predict_udf as predict_udf
from .scoring import score as score
