;;; Vectors for texts, and reranking.

(define-module (whipcrack embeddings)
  #:use-module (ice-9 receive)
  #:use-module (rnrs bytevectors)
  #:use-module (system foreign)
  #:use-module (whipcrack foreign)
  #:export (make-embedder embedder-width embedder-context embed rerank))

(define embedders (handle-type "embedder"))
(define an-embedder (handle embedders))

(define-foreign %new "embedder_new"
  (handle models) options (maybe text) (out '* (new-handle embedders)))
(define-foreign %describe "embedder_describe" an-embedder (out size_t) (out size_t) (out uint64))
(define-foreign %embed "embedder_embed" an-embedder (in-list text) raw size)
(define-foreign %rank "embedder_rank" an-embedder text (in-list text) raw size)

(define* (make-embedder model #:key pooling device context chunk threads (disable '()))
  "MODEL, loaded on a device to embed or to rerank. POOLING is mean, cls, last or rank."
  (let ((embedder (%new model (list device context chunk threads #f #f (string-join disable ","))
                        pooling)))
    (receive (width context bytes) (%describe embedder) (weigh! bytes))
    embedder))

(define (embedder-width embedder)
  (receive (width context bytes) (%describe embedder) width))

(define (embedder-context embedder)
  "The most tokens in a text."
  (receive (width context bytes) (%describe embedder) context))

(define (floats-for texts each)
  (unless (list? texts)
    (fail 'invalid "expected a list, not ~s" texts))
  (make-typed-array 'f32 0 (* each (length texts))))

(define (embed embedder texts)
  "A list with an f32vector of length one for each of a list of strings."
  (let* ((width (embedder-width embedder))
         (all (floats-for texts width)))
    (unless (null? texts)
      (%embed embedder texts all (array-length all)))
    (map (lambda (index)
           (let ((one (make-typed-array 'f32 0 width)))
             (bytevector-copy! all (* 4 index width) one 0 (* 4 width))
             one))
         (iota (length texts)))))

(define (rerank embedder query texts)
  "A list with a score for each of TEXTS, which is higher the better it suits QUERY."
  (let ((scores (floats-for texts 1)))
    (unless (null? texts)
      (%rank embedder query texts scores (array-length scores)))
    (array->list scores)))
