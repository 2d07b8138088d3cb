;;; Images from text, stage by stage. Between the stages are tensors.

(define-module (whipcrack diffusion)
  #:use-module (ice-9 binary-ports)
  #:use-module (system foreign)
  #:use-module (whipcrack elements)
  #:use-module (whipcrack foreign)
  #:export (make-pipeline encode-prompt noise sigmas velocity sample decode-latents save-png))

(define pipelines (handle-type "pipeline"))
(define a-pipeline (handle pipelines))
(define result (out '* new-tensor))

(define-foreign %new "pipeline_new"
  (maybe text) (maybe text) (maybe text) (maybe text) options (out '* (new-handle pipelines)))
(define-foreign encode-prompt "pipeline_encode" a-pipeline text result)
(define-foreign noise "pipeline_noise" a-pipeline size size u64 result)
(define-foreign velocity "pipeline_velocity" a-pipeline a-tensor f32 a-tensor result)
(define-foreign decode-latents "pipeline_decode" a-pipeline a-tensor result)
(define-foreign %sigmas "sigmas" size (maybe text) (maybe f32) raw size)
(define-foreign %sample "pipeline_sample"
  a-pipeline a-tensor a-tensor (maybe a-tensor) f32 (maybe text) size (maybe text) (maybe f32) result)
(define-foreign %png "pipeline_png" a-pipeline a-tensor (maybe text) (out '*) (out size_t))

(define* (make-pipeline #:key folder transformer text-encoder vae device threads (disable '()))
  "Z-Image from a FOLDER of diffusers, in which a file can take the place of any network."
  (%new folder transformer text-encoder vae
        (list device #f #f threads #f #f (string-join disable ","))))

(define* (sigmas steps #:key schedule shift)
  "A list of the noise level before each step, and a zero."
  (unless (and (exact-integer? steps) (<= 1 steps 1000))
    (fail 'invalid "the steps are from 1 to 1000, not ~s" steps))
  (let ((levels (make-typed-array 'f32 0 (1+ steps))))
    (%sigmas steps schedule shift levels (1+ steps))
    (array->list levels)))

(define* (sample pipeline noise caption #:key negative (guidance 1) sampler (steps 8) schedule shift)
  "The latents of an image."
  (%sample pipeline noise caption negative guidance sampler steps schedule shift))

(define* (save-png pipeline image path #:key settings)
  "Write an image to a file that does not exist yet, with the text SETTINGS in it."
  (let ((bytes (call-with-values (lambda () (%png pipeline image settings)) take-bytes))
        (port (open path (logior O_WRONLY O_CREAT O_EXCL) #o666)))
    (put-bytevector port bytes)
    (close-port port)))
