(use-modules (srfi srfi-1) (srfi srfi-64) (support) (whipcrack diffusion) (whipcrack tensor))

(define (file name) (string-append (model-path) "/" name ".gguf"))

(suite
 (define pipeline (make-pipeline #:transformer (file "transformer") #:text-encoder (file "text")
                                 #:vae (file "vae") #:device (device)))
 (define caption (encode-prompt pipeline "a cat"))
 (define start (noise pipeline 12 8 (1- (ash 1 64))))
 (define levels (sigmas 3 #:schedule 'karras))
 (define by-hand
   (fold (lambda (sigma next x) (+ x (* (- next sigma) (velocity pipeline x sigma caption))))
         start levels (cdr levels)))

 (test-equal '(1.0 0.75 0.0) (sigmas 2))
 (test-approximate 0 (item (mean (abs (- by-hand (sample pipeline start caption
                                                         #:steps 3 #:schedule 'karras)))))
                   1e-3)
 (test-equal '(8 12 3) (tensor-shape (decode-latents pipeline by-hand)))
 (test-fails invalid "latents are" (decode-latents pipeline caption))
 (test-fails invalid "a caption is" (velocity pipeline start 1 start))
 (test-fails invalid "samplers are" (sample pipeline start caption #:sampler 'ddim))
 (test-fails invalid "all three" (make-pipeline #:vae (file "vae"))))
