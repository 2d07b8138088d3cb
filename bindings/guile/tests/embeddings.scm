(use-modules (srfi srfi-64) (support) (whipcrack embeddings) (whipcrack llm))

(define texts '("a cat" "two dogs"))

(suite
 (define model (open-model (model-path)))
 (define embedder (make-embedder model #:device (device)))
 (define reranker (make-embedder model #:device (device) #:pooling 'rank))
 (define vectors (embed embedder texts))

 (test-equal '(256 200) (list (embedder-width embedder) (embedder-context embedder)))
 (test-approximate 1 (apply + (map (lambda (x) (* x x)) (array->list (car vectors)))) 1e-5)
 (test-equal (cdr vectors) (embed embedder (cdr texts)))
 (test-assert (not (equal? (car vectors) (cadr vectors))))
 (test-equal '() (embed embedder '()))
 (test-equal (reverse (rerank reranker "pet" texts)) (rerank reranker "pet" (reverse texts)))
 (test-assert (not (apply = (rerank reranker "pet" texts))))
 (test-fails invalid "has 202 tokens" (embed embedder (list (string-join (make-list 200 "a")))))
 (test-fails invalid "is a reranker" (embed reranker texts))
 (test-fails invalid "no reranker" (rerank embedder "pet" texts))
 (test-fails invalid "poolings" (make-embedder model #:pooling 'max))
 (test-fails unsupported "cannot generate" (make-session model #:device (device))))
