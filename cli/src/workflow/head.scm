;;; -*- coding: utf-8 -*-
;;; A ComfyUI workflow. Run it as: guile THIS-FILE [MODELS-FOLDER [OUTPUT-FOLDER]]

(use-modules (ice-9 format) (srfi srfi-1) (whipcrack diffusion) (whipcrack tensor))

(define (argument n default)
  (if (< n (length (command-line))) (list-ref (command-line) n) default))

(define (model-file name . folders)
  (let ((paths (map (lambda (folder) (string-join (list (argument 1 "models") folder name) "/"))
                    folders)))
    (or (find file-exists? paths) (first paths))))

(define (make-folder path)
  (unless (file-exists? path)
    (make-folder (dirname path))
    (mkdir path)))

(define* (output-file prefix #:optional (n 1))
  (let ((path (format #f "~a/~a_~5,'0d_.png" (argument 2 "output") prefix n)))
    (make-folder (dirname path))
    (if (file-exists? path) (output-file prefix (1+ n)) path)))
