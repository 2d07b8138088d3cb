(use-modules (ice-9 receive) (ice-9 threads) (srfi srfi-1) (srfi srfi-64)
             (support) (whipcrack tensor) (whipcrack trace))

(define (plans-of thunk)
  (let ((before (runtime-plans)))
    (thunk)
    (- (runtime-plans) before)))

(define (costly x)
  "Three steps that cannot be fused."
  (matmul (matmul (matmul x x) x) x))

(define (twice n) (tensor `((,n 0) (0 ,n))))

(suite
 (let* ((traces 0)
        (scale (traced (lambda (x factor) (set! traces (1+ traces)) (* (tanh x) factor)))))
   (test-equal "one plan for each signature" '(1 0 1 1 0)
               (map-in-order (lambda (arguments) (plans-of (lambda () (apply scale arguments))))
                             `((,(tensor '(1 2)) 2) (,(tensor '(3 4)) 2) (,(tensor '(1 2 3)) 2)
                               (,(tensor '(1 2)) 3) (,(tensor '(5 6)) 2))))
   (test-equal 3 traces)
   (test-assert (near? '(0 2) (scale (tensor '(0 50)) 2))))

 (let ((wasteful (traced (lambda (x unused) (costly x) (+ x 1)))))
   (test-equal 3 (dispatches-of (evaluate! (costly (twice 2)))))
   (test-equal "dead work and unused arguments run nothing" 1
               (dispatches-of (wasteful (twice 2) (costly (twice 3))))))

 (let ((step (traced (lambda (x) (tensor-cond ((lt x 0) -1) ((gt x 0) (* x 2)) (else 9))))))
   (test-equal "a select is one kernel" 1 (dispatches-of (step (tensor '(1 1 1)))))
   (test-equal '(-1.0 9.0 6.0) (tensor->list (step (tensor '(-5 0 3)))))
   (test-equal 'no (tensor-if #f (error "not taken") 'no)))

 (let* ((entered '())
        (branch (traced (lambda (x costly?)
                          (let ((pending (costly x)))
                            (if (item (gt costly? 0))
                                (begin (set! entered (cons 'costly entered)) pending)
                                (begin (set! entered (cons 'cheap entered)) (- x))))))))
   (test-equal "an untaken branch runs nothing" '(2 4 2 4)
               (map-in-order (lambda (n) (dispatches-of (branch (twice 2) (tensor n)))) '(0 1 0 7)))
   (test-equal "each path is traced once" '(costly cheap) entered)
   (test-equal 0 (plans-of (lambda ()
                             (test-assert (near? '((81 0) (0 81)) (branch (twice 3) (tensor 1))))
                             (test-assert (near? '((-3 0) (0 -3)) (branch (twice 3) (tensor 0))))))))

 (let* ((large? (lambda (x) (gt (amax x) 20)))
        (limit (traced (lambda (x) (let ((y (costly x))) (if (item (large? y)) (- y) y)))))
        (test (let ((y (costly (twice 3)))) (dispatches-of (evaluate! y (large? y))))))
   (test-assert (near? '((-81 0) (0 -81)) (limit (twice 3))))
   (test-assert (near? '((16 0) (0 16)) (limit (twice 2))))
   (test-equal "what ran before a suspension does not run again" (list (+ test 1) test)
               (map-in-order (lambda (n) (dispatches-of (limit (twice n)))) '(4 1))))

 (let ((halvings (traced (lambda (x)
                           (let loop ((x x) (n 0))
                             (if (item (lt x 1)) (values x n) (loop (/ x 2) (1+ n))))))))
   (test-equal '((0.75 2) (0.5 21) (0.25 0) (0.625 3))
               (map-in-order (lambda (x) (receive (rest n) (halvings (tensor x)) (list (item rest) n)))
                             '(3 1048576 1/4 5))))

 (let* ((inner (traced (lambda (x) (* x 2))))
        (outer (traced (lambda (pair) (vector 'sum (+ (inner (car pair)) (cdr pair)) (car pair)))))
        (result (outer (cons (tensor 3) (tensor 4)))))
   (test-equal '(sum 10.0 3.0) (map (lambda (x) (if (tensor? x) (item x) x)) (vector->list result)))
   (test-equal "a trace inside a trace is inlined" 1
               (dispatches-of (outer (cons (tensor 1) (tensor 1)))))
   (test-equal (map (lambda (n) (* 2.0 n)) (iota 16))
               (map join-thread
                    (map (lambda (n) (begin-thread (item (inner (tensor n))))) (iota 16)))))

 (let* ((leaked #f)
        (picky (traced (lambda (x) (set! leaked x) (if (item (gt x 0)) x (+ (ones 2) (ones 3)))))))
   (test-fails invalid "the shapes differ" (picky (tensor 0)))
   (test-equal "a failure spoils nothing" 2.0 (item (picky (tensor 2))))
   (test-fails invalid "only inside its trace" (item leaked)))

 (let ((file (open-weights (model-path))))
   (test-fails invalid "a row of floats for each token" (trace-model file (lambda (tokens _) tokens)))
   (test-fails invalid "only inside its trace or model"
               (trace-model file (lambda (tokens _) (item tokens))))))
