(use-modules (srfi srfi-1) (srfi srfi-64) (support) (whipcrack tensor))

(define (resident-mebibytes)
  (call-with-input-file "/proc/self/statm" (lambda (port) (read port) (quotient (read port) 256))))

(suite
 (test-equal #2f32((1 2) (3 4)) (tensor->array (tensor '(#(1 2) (3 4)))))
 (test-equal #2f32((1 3) (2 4)) (tensor->array (tensor (transpose-array #2f32((1 2) (3 4)) 1 0))))
 (test-equal '((1) (4294967295)) (tensor->list (tensor #u32(1 4294967295) #:shape '(2 1))))
 (test-equal '(#t #f) (tensor->list (tensor '(#t #f))))
 (test-equal 2.5 (item (tensor '((5/2)))))
 (test-equal "#<tensor uint32 (3)>" (object->string (+ (arange 3) 1)))
 (test-equal '(-1.0 0.0) (tensor->list (- (arange 2) 1)))

 (test-equal "what Scheme has too is still Scheme's" '(6 -2 1/2 3 2 7)
             (list (+ 1 2 3) (- 2) (/ 2) (sqrt 9) (floor 5/2) (any identity '(#f 7))))

 (let* ((x (tensor '(1 -2)))
        (unread (matmul x x))
        (y (* 2 (+ (relu x) 1))))
   (test-equal "a chain is one kernel" 1 (dispatches-of (tensor->list y)))
   (test-equal "a value is kept" 0 (dispatches-of (tensor->list y)))
   (test-equal 5.0 (item unread)))

 (let ((file (open-weights (model-path))))
   (test-equal '("llama" 2 none)
               (map (lambda (key) (weights-setting file key 'none))
                    '("general.architecture" "llama.block_count" "absent")))
   (test-equal '(300 256) (tensor-shape (weights-ref file "output.weight")))
   (test-fails not-found "no tensor named \"absent\"" (weights-ref file "absent"))
   (close! file)
   (test-fails invalid "is closed" (weights-ref file "output.weight")))

 (test-fails invalid "add cannot take (f32[2], f32[3]): the shapes differ" (+ (ones 2) (ones 3)))
 (test-fails invalid "expected a tensor, not \"x\"" (relu "x"))
 (test-fails invalid "of one length" (tensor '((1) (2 3))))
 (test-fails invalid "cannot hold -1" (tensor '(-1) #:type 'uint32))
 (test-fails invalid "a length must be positive" (tensor '()))
 (test-fails invalid "one element" (item (ones 2)))
 (test-fails file "absent.gguf" (open-weights "absent.gguf"))

 (let ((before (resident-mebibytes)) (four-mebibytes (make-f32vector (ash 1 20) 1)))
   (do ((n 0 (1+ n))) ((= n 100)) (tensor four-mebibytes))
   (test-assert "the collector frees tensors" (< (resident-mebibytes) (+ before 200)))))
