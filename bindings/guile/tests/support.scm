;;; What the tests share. Their arguments are a model's path and a device.

(define-module (support)
  #:use-module (ice-9 exceptions)
  #:use-module (srfi srfi-1)
  #:use-module (srfi srfi-64)
  #:use-module (whipcrack tensor)
  #:export (suite model-path device near? test-fails dispatches-of))

(define (model-path) (cadr (command-line)))
(define (device) (if (= 3 (length (command-line))) (caddr (command-line)) "cpu"))

(define (run body)
  (let ((runner (test-runner-simple)))
    (test-runner-on-group-begin! runner (const #f))
    (test-runner-on-test-end! runner
                              (lambda (runner)
                                (unless (test-passed? runner)
                                  (format #t "FAILED: ~s ~s~%" (test-runner-test-name runner)
                                          (test-result-alist runner)))))
    (test-with-runner runner
      (test-begin "whipcrack")
      (parameterize ((current-runtime (make-runtime #:device (device)))) (body))
      (test-end))
    (exit (zero? (test-runner-fail-count runner)))))

(define-syntax-rule (suite body ...)
  (run (lambda () body ...)))

(define (near? expected x)
  (let near? ((a expected) (b (tensor->list x)))
    (cond ((list? a) (and (list? b) (= (length a) (length b)) (every near? a b)))
          ((and (number? a) (number? b)) (<= (abs (- a b)) (* 1e-5 (max 1 (abs a)))))
          (else (eq? a b)))))

(define (failure thunk part)
  (guard (error ((whipcrack-error? error)
                 (if (string-contains (exception-message error) part)
                     (whipcrack-error-kind error)
                     (exception-message error))))
    (thunk)
    'no-failure))

(define-syntax-rule (test-fails kind part expression)
  (test-eq part 'kind (failure (lambda () expression) part)))

(define-syntax-rule (dispatches-of body ...)
  (let ((before (runtime-dispatches)))
    body ...
    (- (runtime-dispatches) before)))
